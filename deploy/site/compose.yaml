# Build the image with `docker build -t iff-fcu .` in iff-fcu's checkout. This folder must belong to user 1000.
#   DATA=/path/to/the/images docker compose up -d
services:
  site:
    image: iff-fcu
    pull_policy: never
    command: ["site", "/kit"]
    volumes:
      - .:/kit
      - ${DATA:?Set DATA to the folder of the images}:/kit/data:ro
    # gpus: all
    init: true
    restart: unless-stopped
