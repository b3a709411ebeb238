apiVersion: v1
kind: Service
metadata:
  name: {{ include "bandit.name" . }}
  labels: {{- include "bandit.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "bandit.selector" . | nindent 4 }}
    app.kubernetes.io/component: select
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
