{{- range $name := list "stream" "act" }}
{{- $part := list $ $name }}{{ $own := get $.Values $name }}
{{- if $own.enabled }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpusleuth.metadata" $part | nindent 2 }}
spec:
  replicas: {{ int $own.replicas }}
  strategy:
    # An old process refuses state in a newer format, so two versions must not overlap.
    type: Recreate
  {{- include "gpusleuth.pod" $part | nindent 2 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "gpusleuth.container" $part | indent 10 | trim }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            {{- include "gpusleuth.mounts" $part | nindent 12 }}
      volumes:
        {{- include "gpusleuth.volumes" $part | nindent 8 }}
{{- end }}
{{- end }}
