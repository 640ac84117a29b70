{{- range $part := list "ship" "stream" "act" }}
{{- if (get $.Values $part).enabled }}
{{- $account := printf "%s-%s" (include "gpusleuth.name" $) $part }}
{{- $role := printf "%s:%s" $.Release.Namespace $account }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpusleuth.metadata" (list $ $part) | nindent 2 }}
{{- with include "gpusleuth.rules" (list $ $part) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $role }}
  labels:
    {{- include "gpusleuth.labels" $ | nindent 4 }}
rules:
  {{- trim . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $role }}
  labels:
    {{- include "gpusleuth.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}
