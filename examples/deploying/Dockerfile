# An image that serves a Triton model repository. It is linted, but has not been built or run.
# Build it in the root of a clone:
#
#     docker build -f examples/deploying/Dockerfile -t trt-async:0.3.0 .

FROM python:3.12-slim AS build

# TensorRT comes as a wheel, and NVIDIA's container runtime brings the driver. For TensorRT in place
# of TensorRT-RTX, change rtx to cu12 or cu13.
ARG EXTRAS=rtx,triton,precision
WORKDIR /source
COPY pyproject.toml README.md ./
COPY trt_async trt_async
RUN python -m venv /opt/trt-async && /opt/trt-async/bin/pip install --no-cache-dir ".[${EXTRAS}]"

FROM python:3.12-slim

RUN useradd --uid 10001 --create-home server && install -d -o server -m 700 /state
COPY --from=build /opt/trt-async /opt/trt-async
ENV PATH=/opt/trt-async/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TRT_ASYNC_CACHE=/state/cache \
    TRT_ASYNC_SERVE_HOST=0.0.0.0

# It is a number, so that Kubernetes can tell that it is not root.
USER 10001
EXPOSE 8000 8001 8002

# This speaks plain HTTP, so with TLS give Docker another command. Kubernetes has its own probes.
HEALTHCHECK --start-period=10m CMD ["python", "-c", \
    "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/v2/health/ready')"]

# There is no shell in between, so SIGTERM reaches the server, which drains.
ENTRYPOINT ["trt-async", "serve"]
CMD ["--model-repository=/models"]
