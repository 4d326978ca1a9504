# The cluster's bootstrap addresses, as text or a list.
upstream: ""

# Each has the keys of a [[rule]] table. A change takes effect without a restart.
rules: []
#  - topics: [orders]
#    identity: header:event-id
#    window: 24h

# More than one needs valkey.url.
replicas: 1

valkey:
  url: ""
  # A Secret with the key `password`.
  passwordSecret: ""

image:
  # Build it with scripts/image, and push it to your registry.
  repository: kdedup
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

listen:
  port: 19092
  # The host that clients are given. The Service's name if empty.
  advertise: ""
  # The ids of the brokers, each of which gets a port.
  nodes: ["0-9"]
  # One TLS port for all brokers, in place of that: b{node}.kafka.example.com
  sni: ""
  # A Secret with the keys `tls.crt` and `tls.key`. A renewed one takes effect without a restart.
  tlsSecret: ""
  proxyProtocol: false

admin:
  port: 9644
  # A Secret with the key `token`. Without it, `kdedup forget` and `explain` are turned down.
  tokenSecret: ""

# Further Secrets. `settings` can name their files as ../secrets/NAME/KEY.
secrets: []

# Any other table of the settings file. These win over what the chart sets.
settings: {}
#  state: { memory: 4GiB }
#  upstream:
#    sasl: { mechanism: SCRAM-SHA-512, username: kdedup, password_file: ../secrets/kafka/password }

# The embedded store's volume. There is none with Valkey.
persistence:
  size: 8Gi
  storageClass: ""

service:
  type: ClusterIP
  annotations: {}

# These two need the Prometheus Operator.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}

# Allow for state.memory, limits.buffered and the indexes of state.disk.
resources: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
