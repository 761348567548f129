# The slim image is enough: torch's wheels bring CUDA, and the container runtime brings the driver.
FROM python:3.12-slim-trixie

# g++ builds the core now, and Triton's launchers at the first start. Debian keeps only a package's newest version.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir 'uv>=0.9,<1' \
    && useradd --uid 1000 --create-home --home-dir /cache omni

ARG PYTHON=python3
ARG EXTRAS=server,cupy
ARG WHEELS=/tmp/wheels
ARG ENVIRONMENT=/opt/omni
ARG UV_NO_CACHE=1
WORKDIR /src
COPY . .
# tests/test_install.py runs this instruction as it stands, with its own values for the arguments above.
RUN uv build --python "$PYTHON" --out-dir "$WHEELS" . \
    && uv venv --python "$PYTHON" "$ENVIRONMENT" \
    && uv pip install --python "$ENVIRONMENT" "$(ls "$WHEELS"/*.whl)[$EXTRAS]"

# The weights, the compiled kernels and the tuning are all kept under the home folder.
ENV HOME=/cache PATH=$ENVIRONMENT/bin:$PATH
USER 1000
WORKDIR /cache
VOLUME /cache
EXPOSE 8000

# The first start downloads the weights and compiles the kernels.
HEALTHCHECK --start-period=2h --interval=15s --timeout=5s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health', timeout=4)"]
ENTRYPOINT ["omni", "serve", "--host", "0.0.0.0"]
