{{/* Short enough for a suffix such as -dashboards to fit in 63 characters. */}}
{{- define "bandit.name" -}}
{{ contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "bandit.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "bandit.labels" -}}
{{ include "bandit.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Prometheus's `job` for both deployments: the dashboards and rules take one job for one installation. */}}
{{- define "bandit.job" -}}
{{ .Release.Namespace }}/{{ include "bandit.name" . }}
{{- end }}

{{- define "bandit.variable" -}}
BANDIT_{{ . | upper | replace "-" "_" }}
{{- end }}
