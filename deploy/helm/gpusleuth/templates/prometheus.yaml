{{- if .Values.prometheus.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "gpusleuth.metadata" (list . "metrics") | nindent 2 }}
    {{- with .Values.prometheus.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels:
      {{- include "gpusleuth.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      relabelings:
        # The rules know the jobs gpusleuth-ship, gpusleuth-stream and gpusleuth-act.
        - sourceLabels: [__meta_kubernetes_pod_container_name]
          targetLabel: job
          replacement: gpusleuth-$1
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: node
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gpusleuth.metadata" (list . "rules") | nindent 2 }}
    {{- with .Values.prometheus.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  groups:
    {{- $rules := .Files.Get "files/rules.yml" | replace "docs/runbooks.md" .Values.prometheus.runbookUrl | fromYaml }}
    {{- range $rules.groups }}
    {{- /* A part that is not installed would be reported as down. */}}
    {{- if (get $.Values (trimPrefix "gpusleuth-" .name)).enabled }}
    {{- list . | toYaml | nindent 4 }}
    {{- end }}
    {{- end }}
{{- end }}
