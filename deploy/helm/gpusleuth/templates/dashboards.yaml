{{- if .Values.dashboards.enabled }}
{{- range $path, $content := .Files.Glob "files/dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpusleuth.metadata" (list $ (base $path | trimSuffix ".json" | printf "dashboard-%s")) | nindent 2 }}
    {{- with $.Values.dashboards.labels }}{{ toYaml . | nindent 4 }}{{ end }}
  annotations: {{ toJson $.Values.dashboards.annotations }}
data:
  {{- /* The sidecar puts every chart's files into one folder. */}}
  gpusleuth-{{ base $path }}: |
    {{- toString $content | trim | nindent 4 }}
{{- end }}
{{- end }}
