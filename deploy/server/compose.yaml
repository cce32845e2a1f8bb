# Build the image with `docker build -t iff-fcu .` in iff-fcu's checkout. This folder must belong to user 1000.
#   docker compose up -d
#   docker compose exec server iff-fcu train study.toml --out runs/study --connection @connection
name: iff-fcu-server
services:
  server:
    image: iff-fcu
    pull_policy: never
    command: ["server", "/kit"]
    working_dir: /kit
    environment:
      IFF_FCU_KEY: /kit/signing.key  # which must outlast the container
    volumes:
      - .:/kit
    ports:
      - "@port:@port"  # never the control port
    shm_size: 2gb
    ulimits:
      core: 0
    init: true
    restart: unless-stopped
