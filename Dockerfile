# The CI, development and runtime images (targets `ci`, `dev` and `runtime`), for any row of ci/matrix.toml.
# Build them with `cargo xtask image`, which adds the labels. What goes in is decided by the scripts in
# docker/, which manylinux/Dockerfile runs too. Downloads have stages of their own, so that no certificate
# or cache reaches an image.

# matrix:begin arguments
ARG BASE_IMAGE=debian:bookworm-20261104-slim
ARG RUNTIME_IMAGE=debian:bookworm-20261104-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.9.0
ARG ROW=cuda12.9
# matrix:end

FROM --platform=$BUILDPLATFORM ${MICROMAMBA_IMAGE} AS micromamba

FROM --platform=$BUILDPLATFORM ${BASE_IMAGE} AS debian
COPY docker/apt.sh docker/system.sh /opt/ci/docker/
RUN /opt/ci/docker/system.sh
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY docker/toolchain.py docker/online.sh /opt/ci/docker/
ENV TOOLCHAINS_DIR=/opt/toolchains

# Each download depends on its own pins only, so that other edits to the matrix leave it cached.
FROM debian AS pins
COPY ci/matrix.toml /opt/ci/ci/
COPY docker/pins.sh /opt/ci/docker/
ARG ROW
RUN /opt/ci/docker/pins.sh "$ROW"

FROM debian AS tools
COPY --from=pins /pins/tools.json /
ARG CA_CERTIFICATES
RUN /opt/ci/docker/online.sh /opt/ci/docker/toolchain.py install-locked /tools.json

FROM debian AS syft
COPY --from=pins /pins/syft.json /
ARG CA_CERTIFICATES
RUN /opt/ci/docker/online.sh /opt/ci/docker/toolchain.py install-locked /syft.json
COPY docker/mounted_syft.sh /

FROM debian AS row
COPY --from=pins /pins/row.json /
ARG CA_CERTIFICATES
RUN /opt/ci/docker/online.sh /opt/ci/docker/toolchain.py install-locked /row.json

FROM debian AS builder
COPY --from=tools /opt/toolchains /opt/toolchains
ENV PATH=/opt/allfold/bin:/opt/cuda/bin:/opt/toolchains/cmake/bin:/opt/toolchains/rust/bin:${PATH}

FROM builder AS product
COPY . /source
ARG CA_CERTIFICATES
ARG RELEASE
ARG TARGETARCH
ARG CUDA_INSTALLER
RUN /opt/ci/docker/online.sh /source/docker/product.sh

# The runtime image has no linker.
FROM product AS shared-product
RUN rm /product/opt/allfold/lib/libnccl_static.a

FROM ${RUNTIME_IMAGE} AS runtime
COPY docker/apt.sh /opt/ci/docker/
RUN /opt/ci/docker/apt.sh ibverbs-providers python3 && useradd --create-home --uid 1000 allfold
COPY --from=shared-product /product/opt/allfold /opt/allfold
COPY --from=product /product/opt/ci /opt/ci
ENV PATH=/opt/allfold/bin:${PATH}
RUN --mount=from=syft,target=/mnt \
    /opt/ci/docker/link.sh && /opt/ci/docker/sbom.sh /mnt/mounted_syft.sh allfold-runtime
USER 1000
WORKDIR /home/allfold
RUN self-test
LABEL org.opencontainers.image.description="allfold's library, command and Python package, with the RDMA providers"
ENTRYPOINT ["/opt/ci/docker/entrypoint.sh"]
CMD ["bash"]

FROM builder AS ci
COPY --from=row /opt/toolchains /opt/toolchains
COPY --from=product /product/opt /opt
ARG ROW
ENV ROW=${ROW} CUDA_HOME=/opt/cuda NCCL_ROOT=/opt/allfold PKG_CONFIG_PATH=/opt/allfold/lib/pkgconfig \
    C_INCLUDE_PATH=/opt/allfold/include:/opt/cuda/include CPLUS_INCLUDE_PATH=/opt/allfold/include:/opt/cuda/include \
    LIBRARY_PATH=/opt/allfold/lib:/opt/cuda/lib64:/opt/cuda/lib64/stubs
RUN --mount=from=syft,source=/opt/toolchains/syft/bin,target=/mnt \
    /opt/ci/docker/link.sh && /opt/ci/docker/sbom.sh /mnt/syft allfold-ci
RUN self-test
LABEL org.opencontainers.image.description="allfold with the toolchains of row ${ROW}"
ENTRYPOINT ["/opt/ci/docker/entrypoint.sh"]
CMD ["bash"]

FROM ci AS dev
ARG USER_ID=1000
RUN --mount=from=syft,source=/opt/toolchains/syft/bin,target=/mnt \
    /opt/ci/docker/developer.sh "$USER_ID" && /opt/ci/docker/sbom.sh /mnt/syft allfold-dev
USER developer
WORKDIR /home/developer
RUN self-test
