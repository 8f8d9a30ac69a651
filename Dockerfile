# One image builds, pulls and serves. CUDA's libraries come with torch, and the driver from the host.
FROM python:3.12-slim

# A layer of its own: it is large and seldom changes. Cubins, and so digests, depend on the NVRTC version.
RUN pip install --no-cache-dir torch==2.13.0 nvidia-cuda-nvrtc==13.0.88

COPY pyproject.toml README.md /src/
COPY conf /src/conf
COPY adamk /src/adamk
RUN pip install --no-cache-dir '/src[parquet]' \
    && useradd --uid 10001 --user-group --create-home adamk

# The second is where GKE mounts the driver. NVIDIA_VISIBLE_DEVICES stays unset, so a container sees only its own GPU.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

USER 10001:10001
WORKDIR /home/adamk
EXPOSE 8000
ENTRYPOINT ["adamk"]
CMD ["--help"]
