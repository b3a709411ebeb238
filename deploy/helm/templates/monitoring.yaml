{{- $name := include "bandit.name" . }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  labels: {{- include "bandit.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "bandit.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 8080, targetPort: http}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- include "bandit.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "bandit.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if .Values.secrets.token }}
      authorization:
        credentials: {{ toJson .Values.secrets.token }}
      {{- else if not (index .Values.settings "no-auth") }}
      {{- fail "The ServiceMonitor needs secrets.token or settings.no-auth: Prometheus is not given the admin token" }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ include "bandit.job" . | quote }}}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- include "bandit.labels" . | nindent 4 }}
    {{- with .Values.prometheusRule.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  {{- .Files.Get "files/rules.yml"
    | replace `job=~".+"` (printf "job=%q" (include "bandit.job" .))
    | replace "runbook_url: docs/runbook.md" (printf "runbook_url: %s" .Values.prometheusRule.runbookUrl)
    | nindent 2 }}
{{- end }}
{{- if .Values.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboards
  labels: {{- include "bandit.labels" . | nindent 4 }}
    {{- with .Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  bandit-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- end }}
{{- end }}
