FROM python:3.11-slim AS build
COPY pyproject.toml constraints.txt README.md /src/
COPY pipeline /src/pipeline
COPY sql /src/sql
RUN python -m venv /opt/llmortem \
    && /opt/llmortem/bin/pip install --no-cache-dir -c /src/constraints.txt '/src[s3]'

FROM python:3.11-slim
# The report's charts need a font to measure their labels.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-dejavu-core \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /nonexistent llmortem \
    && install -d -o llmortem -g llmortem /data
COPY --from=build /opt/llmortem /opt/llmortem
ENV PATH=/opt/llmortem/bin:$PATH
# By number, so that Kubernetes can verify `runAsNonRoot`.
USER 10001:10001
WORKDIR /data
ENTRYPOINT ["llmortem"]
CMD ["--help"]
