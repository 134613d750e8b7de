# docker compose -f docker-compose.ray.yml -f docker-compose.ray-nvidia.yml up head    # or worker
services:
  head:
    extends: {file: docker-compose.nvidia.yml, service: gpujobs}
  worker:
    extends: {file: docker-compose.nvidia.yml, service: gpujobs}
