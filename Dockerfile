# BUILDER needs rustup, a C compiler, Python 3.11, openssl and a CA bundle. RUNTIME needs a glibc no
# older than BUILDER's.
ARG BUILDER=rust:1.95-trixie
ARG RUNTIME=gcr.io/distroless/cc-debian13:nonroot

FROM ${BUILDER} AS build
RUN rustup component add llvm-tools
WORKDIR /build
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry,sharing=locked \
    binary=$(scripts/build-with-profile.sh) && cp "$binary" seawall && mkdir state

FROM ${RUNTIME}
LABEL org.opencontainers.image.title="seawall" \
      org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /build/seawall /usr/local/bin/seawall
COPY --from=build --chown=65532:65532 /build/state /var/lib/seawall
COPY examples/compose/policy /etc/seawall
ENV PATH=/usr/local/bin:/usr/bin:/bin \
    XDG_STATE_HOME=/var/lib

# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
# The store, and the only place that seawall writes to.
VOLUME /var/lib/seawall
EXPOSE 7410 7411
HEALTHCHECK --interval=10s --timeout=5s --start-period=5s CMD ["seawall", "health"]
ENTRYPOINT ["seawall"]
CMD ["run", "/etc/seawall"]
