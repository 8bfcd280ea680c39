apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cgperf.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "cgperf.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "cgperf.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "cgperf.config" . | sha256sum }}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: cgperfd
          image: {{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [--config, /etc/cgperf/config/cgperfd.yaml]
          env:
            - name: CGPERF_HOST
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          # Kubernetes has no other way to give a pod the host's cgroup namespace.
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
          {{- $scheme := ternary "HTTPS" "HTTP" (eq (toString .Values.config.listeners.http_tls) "true") }}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
          volumeMounts:
            - {name: config, mountPath: /etc/cgperf/config, readOnly: true}
            - {name: state, mountPath: /var/lib/cgperf}
            - {name: run, mountPath: /run/cgperf}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: logs, mountPath: /var/log, readOnly: true}
            {{- if .Values.criSocket }}
            - {name: cri, mountPath: /run/cri.sock}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /etc/cgperf/tls, readOnly: true}
            {{- end }}
            {{- if .Values.tokenSecret }}
            - {name: tokens, mountPath: /etc/cgperf/tokens, readOnly: true}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ .Release.Name }}}}
        - {name: state, hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: run, emptyDir: {}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: logs, hostPath: {path: /var/log}}
        {{- with .Values.criSocket }}
        - {name: cri, hostPath: {path: {{ . | quote }}, type: Socket}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.tokenSecret }}
        - {name: tokens, secret: {secretName: {{ . | quote }}}}
        {{- end }}
