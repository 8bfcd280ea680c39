{{- define "cgperf.labels" -}}
app.kubernetes.io/name: cgperf
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cgperf.config" -}}
{{- $implied := dict }}
{{- if .Values.criSocket }}
{{- $_ := set $implied "discovery" (dict "cri_socket" (printf "/run/cri/%s" (base .Values.criSocket))) }}
{{- end }}
{{- if .Values.tlsSecret }}
{{- $_ := set $implied "listeners" (dict "grpc" "0.0.0.0:7470") }}
{{- $_ := set $implied "tls" (dict "certificate" "/etc/cgperf/tls/tls.crt" "key" "/etc/cgperf/tls/tls.key" "client_ca" "/etc/cgperf/tls/ca.crt") }}
{{- end }}
{{- mergeOverwrite $implied (deepCopy .Values.config) | toYaml }}
{{- end }}
