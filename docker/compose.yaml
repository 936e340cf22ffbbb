# Three containers all-reduce over TCP, with Docker's default limits: no --ipc=host, --shm-size,
# --ulimit or capability.
#
#   cargo xtask image
#   ALLFOLD_SECRET=$(openssl rand -hex 16) docker compose --file docker/compose.yaml up

x-rank: &rank
  image: ${IMAGE:-allfold-ci}
  command: allfold bench all-reduce --max-bytes 8M
x-job: &job
  WORLD_SIZE: 3
  ALLFOLD_ROOT: rank0:29500
  ALLFOLD_SECRET: ${ALLFOLD_SECRET:?set it to a random string, which ranks prove that they know}

services:
  rank0:
    <<: *rank
    environment: { <<: *job, RANK: 0 }
  rank1:
    <<: *rank
    environment: { <<: *job, RANK: 1 }
    depends_on: [rank0]
  rank2:
    <<: *rank
    environment: { <<: *job, RANK: 2 }
    depends_on: [rank0]
