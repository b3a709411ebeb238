# From the root of a clone: docker build -f deploy/Dockerfile -t bandit-worker:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY LICENSE README.md constraints.txt pyproject.toml ./
COPY worker worker
RUN python -m venv --without-pip /opt/venv \
    && python -m pip --python /opt/venv/bin/python install --only-binary :all: --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
# Every address, of IPv6 and IPv4 alike.
ENV PATH=/opt/venv/bin:$PATH BANDIT_LISTEN=[::]:8080
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=20s CMD ["python", "-c", "import http.client, os; \
c = http.client.HTTPConnection('127.0.0.1', int(os.environ['BANDIT_LISTEN'].split(':')[-1]), timeout=4); \
c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["bandit-worker"]
CMD ["serve"]
