{{- if not (or .Values.secrets.token (index .Values.secrets "admin-token") (index .Values.settings "no-auth")) }}
{{- fail "Set secrets.token, or settings.no-auth=true to let anyone who reaches the service select and read" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "bandit.name" . }}
  labels: {{- include "bandit.labels" . | nindent 4 }}
data:
  experiments.toml: {{ dict "experiments" (.Values.experiments | default dict) | toToml | toJson }}
  {{- with .Values.mapping }}
  mapping.toml: {{ toToml . | toJson }}
  {{- end }}
