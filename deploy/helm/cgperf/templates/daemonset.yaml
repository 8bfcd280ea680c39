{{- if .Values.checkPodSecurity }}
{{- $level := dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "privileged" (lookup "v1" "Namespace" "" .Release.Namespace) }}
{{- if ne $level "privileged" }}
{{- fail (printf "the namespace %s enforces the Pod Security level `%s`, which forbids pods that see the node's processes; install into a namespace of its own, or run: kubectl label --overwrite namespace %s pod-security.kubernetes.io/enforce=privileged" .Release.Namespace $level .Release.Namespace) }}
{{- end }}
{{- end }}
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
          securityContext:
            readOnlyRootFilesystem: true
            {{- if .Values.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: true
            capabilities:
              drop: [ALL]
              add: [PERFMON, BPF, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG, IPC_LOCK, SYS_NICE, SYS_ADMIN]
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7470}
            - {name: http, containerPort: 7471}
          {{- $scheme := ternary "HTTPS" "HTTP" (eq (toString .Values.config.listeners.http_tls) "true") }}
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            # A busy node is when its profile is wanted most.
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/cgperf/config, readOnly: true}
            - {name: state, mountPath: /var/lib/cgperf}
            - {name: run, mountPath: /run/cgperf}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: logs, mountPath: /var/log, readOnly: true}
            {{- if .Values.criSocket }}
            - {name: cri, mountPath: /run/cri, readOnly: true, mountPropagation: HostToContainer}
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
        # The directory, since a runtime that restarts makes a new socket.
        - {name: cri, hostPath: {path: {{ dir . | quote }}, type: Directory}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ . | quote }}}}
        {{- end }}
        {{- with .Values.tokenSecret }}
        - {name: tokens, secret: {secretName: {{ . | quote }}}}
        {{- end }}
