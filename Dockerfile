# Any base that has apt, Python 3.11 or later and Redis 7 in its packages. Nothing below names an
# architecture, so the same file builds for amd64 and arm64.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS runtime
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates python3 redis-server \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

FROM runtime AS build
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3-venv
COPY pyproject.toml README.md LICENSE /src/
COPY common /src/common
COPY services /src/services
# py-rattler only fetches Redis. Bytecode that is never checked against its source's date stays
# valid whatever a builder does to dates; without it the agent starts slower and shares less memory.
RUN python3 -m venv /opt/microgpu \
 && /opt/microgpu/bin/pip install --no-cache-dir --no-compile /src \
 && /opt/microgpu/bin/pip uninstall --yes py-rattler setuptools pip \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/microgpu/lib

FROM runtime
COPY --from=build /opt/microgpu /opt/microgpu
ENV PATH=/opt/microgpu/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
EXPOSE 8080
HEALTHCHECK --interval=30s --timeout=5s --start-period=10s CMD ["python3", "-c", "\
import http.client, os, sys; \
reporter = http.client.HTTPConnection('127.0.0.1', os.environ.get('HTTP_PORT') or 8080, timeout=4); \
reporter.request('GET', '/health'); \
sys.exit(reporter.getresponse().status != 200)"]
ENTRYPOINT ["microgpu"]
CMD ["agent"]
