# The CI and development images (targets `ci` and `dev`), for any row of ci/matrix.toml.
# Build them with `cargo xtask image`. What goes in is decided by the scripts in docker/, which
# manylinux/Dockerfile runs too. Downloads have stages of their own, so that no certificate or cache
# reaches the image.

# matrix:begin arguments
ARG BASE_IMAGE=debian:bookworm-20261104-slim
ARG MICROMAMBA_IMAGE=mambaorg/micromamba:2.9.0
ARG ROW=cuda12.9
# matrix:end

FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${BASE_IMAGE} AS system
COPY docker/system.sh /opt/ci/docker/
RUN bash /opt/ci/docker/system.sh
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY docker/toolchain.py docker/online.sh /opt/ci/docker/
ENV TOOLCHAINS_DIR=/opt/toolchains \
    PATH=/opt/allfold/bin:/opt/cuda/bin:/opt/toolchains/rust/bin:${PATH}

# Each download depends on its own pins only, so that other edits to the matrix leave it cached.
FROM system AS pins
COPY ci/matrix.toml /opt/ci/ci/
ARG ROW
RUN /opt/ci/docker/toolchain.py lock rust >/rust.json \
 && /opt/ci/docker/toolchain.py lock "$ROW" >/row.json

FROM system AS rust
COPY --from=pins /rust.json /
ARG CA_CERTIFICATES
RUN /opt/ci/docker/online.sh /opt/ci/docker/toolchain.py install-locked /rust.json

FROM system AS row
COPY --from=pins /row.json /
ARG CA_CERTIFICATES
RUN /opt/ci/docker/online.sh /opt/ci/docker/toolchain.py install-locked /row.json

FROM rust AS product
COPY . /source
ARG CA_CERTIFICATES
ARG TARBALL
ARG CUDA_INSTALLER
RUN /opt/ci/docker/online.sh /source/docker/product.sh

FROM system AS ci
COPY --from=rust /opt/toolchains /opt/toolchains
COPY --from=row /opt/toolchains /opt/toolchains
COPY --from=product /product/opt /opt
ARG ROW
ENV ROW=${ROW} CUDA_HOME=/opt/cuda NCCL_ROOT=/opt/allfold PKG_CONFIG_PATH=/opt/allfold/lib/pkgconfig
RUN /opt/ci/docker/link.sh && self-test
ARG VERSION
ARG REVISION
LABEL org.opencontainers.image.title=allfold-ci \
      org.opencontainers.image.description="allfold with the toolchains of row ${ROW}" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}"
ENTRYPOINT ["/opt/ci/docker/entrypoint.sh"]
CMD ["bash"]

FROM ci AS dev
ARG USER_ID=1000
RUN /opt/ci/docker/developer.sh "$USER_ID"
USER developer
WORKDIR /home/developer
RUN self-test
LABEL org.opencontainers.image.title=allfold-dev
