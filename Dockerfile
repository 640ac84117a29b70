# docker build --target ship --tag gpusleuth-ship .    the node agent, with bcc and journalctl
# docker build --tag gpusleuth .                       stream, act and every other command
FROM python:3.11-slim-bookworm AS base
ENV PATH=/opt/gpusleuth/bin:$PATH PYTHONUNBUFFERED=1
ENTRYPOINT ["gpusleuth"]

FROM base AS build-ship
COPY . /source
RUN python -m venv /opt/gpusleuth \
    && /opt/gpusleuth/bin/pip install --no-cache-dir -c /source/constraints.txt /source

FROM build-ship AS build-server
RUN /opt/gpusleuth/bin/pip install --no-cache-dir -c /source/constraints.txt '/source[server]'

FROM base AS ship
# gpusleuth loads bcc from Debian's own folder, whichever Python runs it. systemd has journalctl.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-bpfcc systemd \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build-ship /opt/gpusleuth /opt/gpusleuth
CMD ["ship"]

FROM base AS server
RUN useradd --create-home --uid 10001 gpusleuth
COPY --from=build-server /opt/gpusleuth /opt/gpusleuth
USER 10001
WORKDIR /home/gpusleuth
CMD ["stream"]
