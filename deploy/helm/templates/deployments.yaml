{{- $settings := deepCopy .Values.settings }}
{{- $mounted := dict }}
{{- range $flag, $source := .Values.secrets }}{{ if $source }}
  {{- $_ := set $mounted (printf "%s-file" $flag) $source }}
  {{- $_ := unset $settings $flag }}
{{- end }}{{ end }}
{{- range $flag, $source := .Values.files }}{{ if $source }}
  {{- $_ := set $mounted $flag $source }}
{{- end }}{{ end }}
{{- range $flag, $_ := $mounted }}
  {{- $_ := set $settings $flag (printf "/etc/bandit/%s" $flag) }}
{{- end }}
{{- $_ := set $settings "experiments" "/etc/bandit/experiments.toml" }}
{{- if .Values.mapping }}
  {{- $_ := set $settings "mapping" "/etc/bandit/mapping.toml" }}
{{- end }}

{{- range $role := list "ingest" "select" }}
{{- $own := index $.Values $role }}
{{- $name := printf "%s-%s" (include "bandit.name" $) $role }}
{{- $component := printf "app.kubernetes.io/component: %s" $role }}
{{- $labels := printf "%s\n%s" (include "bandit.labels" $) $component }}
{{- $selector := printf "%s\n%s" (include "bandit.selector" $) $component }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
      annotations:
        checksum/config: {{ list $.Values.experiments $.Values.mapping | toJson | sha256sum | quote }}
        {{- with $own.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      {{- with $.Values.serviceAccountName }}
      serviceAccountName: {{ . }}
      {{- end }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      imagePullSecrets: {{ toJson $.Values.image.pullSecrets }}
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {{ toJson $own.nodeSelector }}
      tolerations: {{ toJson $own.tolerations }}
      affinity: {{ toJson $own.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: worker
          image: {{ printf "%s:%v" $.Values.image.repository ($.Values.image.tag | default $.Chart.AppVersion) | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args: [serve, --roles, {{ $role }}, --processes, {{ quote $own.processes }}]
          env:
            {{- range $flag, $value := $settings }}{{ if not (kindIs "invalid" $value) }}
            - name: {{ include "bandit.variable" $flag }}
              {{- /* Without toJson, Helm writes 1000000 as 1e+06. */}}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}{{ end }}
          ports:
            - {name: http, containerPort: 8080}
          # Neither probe fails when Kafka or Redis does: selection goes on from the last snapshot.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if eq $role "select" }}
          lifecycle:
            preStop: # go on answering until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          {{- end }}
          resources: {{ toJson $own.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/bandit, readOnly: true}
      volumes:
        - name: config
          projected:
            sources:
              - configMap: {name: {{ include "bandit.name" $ }}}
              {{- range $flag, $source := $mounted }}
              - secret:
                  name: {{ quote $source.name }}
                  items: [{key: {{ quote $source.key }}, path: {{ $flag }}}]
              {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: {{ $own.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $own.autoscaling.targetCPU }}}
{{- end }}
{{- end }}
