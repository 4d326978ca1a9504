# From the repository's root: docker build -f packaging/Dockerfile -t kdedup .

FROM rust:1-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin kdedup

FROM debian:trixie-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 10001 -g 10001 -m 0700 /var/lib/kdedup
COPY --from=build /src/target/release/kdedup /usr/local/bin/kdedup
USER 10001:10001
# The default state folder is below the working directory, so it lands on the volume.
WORKDIR /var/lib/kdedup
VOLUME /var/lib/kdedup
ENTRYPOINT ["kdedup"]
CMD ["run"]
