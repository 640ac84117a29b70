{{- range $part := list "ship" "stream" "act" }}
{{- if (get $.Values $part).enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpusleuth.metadata" (list $ $part) | nindent 2 }}
data:
  gpusleuth.yaml: |
    {{- include "gpusleuth.config" (list $ $part) | nindent 4 }}
{{- end }}
{{- end }}
