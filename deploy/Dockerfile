# From the repository's root: docker build -f deploy/Dockerfile -t masterline .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN AWS_LC_SYS_USE_SYSTEM=0 cargo build --release --locked --bin masterline

# With --target stop-hook: an image that has cp, to put the binary into a Redis pod.
FROM debian:bookworm-slim AS stop-hook
COPY --from=build /src/target/release/masterline /usr/bin/masterline
USER 65532:65532

FROM gcr.io/distroless/cc-debian12:nonroot
COPY --from=build /src/target/release/masterline /usr/bin/masterline
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 6479 9479
HEALTHCHECK --interval=10s --start-period=30s CMD ["/usr/bin/masterline", "probe"]
ENTRYPOINT ["/usr/bin/masterline"]
