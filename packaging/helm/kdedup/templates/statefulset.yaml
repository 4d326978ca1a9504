{{- $name := include "kdedup.name" . }}
{{- $secrets := concat .Values.secrets (list .Values.listen.tlsSecret .Values.admin.tokenSecret .Values.valkey.passwordSecret) | compact | uniq }}
# Also on Valkey: a replica that restarts takes its predecessor's place by its host name.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "kdedup.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ $name }}-admin
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "kdedup.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kdedup.labels" . | nindent 8 }}
      annotations:
        # Rules are reloaded. Any other setting restarts the pods.
        checksum/settings: {{ include "kdedup.settings" . | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      # A Service called kdedup would set KDEDUP_* variables.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      containers:
        - name: kdedup
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run, --config, /etc/kdedup/settings/kdedup.toml]
          workingDir: /var/lib/kdedup
          ports:
            - { name: bootstrap, containerPort: {{ int .Values.listen.port }} }
            - { name: admin, containerPort: {{ int .Values.admin.port }} }
          startupProbe:
            httpGet: { path: /livez, port: admin }
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: { path: /livez, port: admin }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            # Until every node has taken the pod out of the Service.
            preStop:
              sleep: { seconds: 5 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: settings, mountPath: /etc/kdedup/settings, readOnly: true }
            - { name: state, mountPath: /var/lib/kdedup }
            {{- range $index, $secret := $secrets }}
            - { name: secret-{{ $index }}, mountPath: /etc/kdedup/secrets/{{ $secret }}, readOnly: true }
            {{- end }}
      volumes:
        - { name: settings, configMap: { name: {{ $name }} } }
        {{- if .Values.valkey.url }}
        - { name: state, emptyDir: {} }
        {{- end }}
        {{- range $index, $secret := $secrets }}
        - { name: secret-{{ $index }}, secret: { secretName: {{ $secret | quote }}, defaultMode: 288 } }
        {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "kdedup.selector" . | nindent 14 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
  {{- if not .Values.valkey.url }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.persistence.size | quote }}
  {{- end }}
