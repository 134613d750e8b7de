# docker compose -f docker-compose.yml -f docker-compose.nvidia.yml up
services:
  gpujobs:
    build:
      args:
        CUDA: ${GPUJOBS_CUDA:-cuda13}
    image: gpujobs:${GPUJOBS_CUDA:-cuda13}
    environment:
      NVIDIA_DRIVER_CAPABILITIES: compute,utility
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]
