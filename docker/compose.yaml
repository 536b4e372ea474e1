# The DICOM node. Put site.yaml and an empty folder node/ beside this file, as docs/node.md says.
services:
  cbct2ct:
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    image: cbct2ct
    command: [serve, --out, /data/node, --site, /data/site.yaml]
    # The site file alone then says where it listens, and the callers keep their own addresses.
    network_mode: host
    volumes:
      - {type: bind, source: ./node, target: /data/node, bind: {create_host_path: false}}
      - {type: bind, source: ./site.yaml, target: /data/site.yaml, read_only: true, bind: {create_host_path: false}}
    init: true
    cap_drop: [ALL]
    restart: unless-stopped
