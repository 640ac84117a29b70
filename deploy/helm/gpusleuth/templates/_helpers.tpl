{{/* Templates about one part take (list $ "ship"). */}}

{{- define "gpusleuth.name" -}}
{{- $name := contains "gpusleuth" .Release.Name | ternary .Release.Name (printf "%s-gpusleuth" .Release.Name) -}}
{{- $name | trunc 50 | trimSuffix "-" -}}
{{- end }}

{{- define "gpusleuth.selector" -}}
app.kubernetes.io/name: gpusleuth
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gpusleuth.labels" -}}
{{ include "gpusleuth.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gpusleuth.metadata" -}}
{{- $ := first . }}{{ $part := last . -}}
name: {{ include "gpusleuth.name" $ }}-{{ $part }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "gpusleuth.labels" $ | nindent 2 }}
  app.kubernetes.io/component: {{ $part }}
{{- end }}

{{/* The part's config file. */}}
{{- define "gpusleuth.config" -}}
{{- $ := first . }}{{ $part := last . }}{{ $own := get $.Values $part }}
{{- $all := deepCopy $.Values.config }}
{{- $_ := required "set config.kafka.brokers" $all.kafka.brokers }}
{{- $config := pick $all "cluster" "kafka" $part }}
{{- $section := get $config $part | default dict }}
{{- $_ = set $section "listen" (printf "0.0.0.0:%d" (int $own.port)) }}
{{- $_ = set $config $part $section }}
{{- if eq $part "ship" }}
  {{- $_ = unset $config.kafka "schema_registry" }}
  {{- $_ = set $section "state_dir" "/var/lib/gpusleuth" }}
  {{- if not $own.privileged }}
    {{- if not (dig "journal" true $section) }}
      {{- fail "without config.ship.journal, only ship.privileged can read the kernel's Xids" }}
    {{- end }}
    {{- $_ = set $section "kernel_log" false }}
  {{- end }}
{{- else }}
  {{- $_ = required "set config.store.location" $all.store.location }}
  {{- $config = merge $config (pick $all "store" "stream" "detect") }}
{{- end }}
{{- if $config.kafka.sasl }}
  {{- $user := $own.kafkaUser | default $config.kafka.sasl.username }}
  {{- $_ = set $config.kafka.sasl "username" (required (printf "set %s.kafkaUser" $part) $user) }}
{{- else if $own.kafkaUser }}
  {{- fail (printf "%s.kafkaUser needs config.kafka.sasl" $part) }}
{{- end }}
{{- if and (contains "/etc/gpusleuth/secrets/" (toJson $config)) (not $own.existingSecret) }}
  {{- fail (printf "the config names files in /etc/gpusleuth/secrets: set %s.existingSecret" $part) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* A workload's selector and its pod, up to what differs between the parts. */}}
{{- define "gpusleuth.pod" -}}
{{- $ := first . }}{{ $part := last . }}{{ $own := get $.Values $part -}}
selector:
  matchLabels:
    {{- include "gpusleuth.selector" $ | nindent 4 }}
    app.kubernetes.io/component: {{ $part }}
template:
  metadata:
    labels:
      {{- include "gpusleuth.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $part }}
    annotations:
      checksum/config: {{ include "gpusleuth.config" . | sha256sum | quote }}
      {{- with $own.podAnnotations }}{{ toYaml . | nindent 6 }}{{ end }}
  spec:
    serviceAccountName: {{ include "gpusleuth.name" $ }}-{{ $part }}
    automountServiceAccountToken: {{ not (empty (include "gpusleuth.rules" .)) }}
    # A Service named gpusleuth-... would set variables that gpusleuth reads as its configuration.
    enableServiceLinks: false
    {{- with $.Values.imagePullSecrets }}
    imagePullSecrets: {{ toJson . }}
    {{- end }}
    {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
    {{- with get $own $key }}
    {{ $key }}: {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end }}

{{- define "gpusleuth.container" -}}
{{- $ := first . }}{{ $part := last . }}{{ $own := get $.Values $part }}
{{- $image := $own.image | default $.Values.image -}}
name: {{ $part }}
image: {{ printf "%s:%s" $image.repository ($image.tag | default $.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
args: [{{ $part }}]
ports:
  - {name: metrics, containerPort: {{ int $own.port }}}
resources: {{ toJson $own.resources }}
terminationMessagePolicy: FallbackToLogsOnError
startupProbe:
  httpGet: {path: /metrics, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 36
# So a rollout with a wrong password or address stops at its first pods.
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 30
  timeoutSeconds: 5
  {{- /* A worker's also fails in an outage. At 15 minutes, restarts never earn a back-off. */}}
  failureThreshold: {{ eq $part "stream" | ternary 30 3 }}
env:
  - {name: GPUSLEUTH_CONFIG, value: /etc/gpusleuth/config/gpusleuth.yaml}
  - {name: HOME, value: /tmp}
  {{- if eq $part "ship" }}
  - name: GPUSLEUTH_SHIP__NODE
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  - {name: NVIDIA_VISIBLE_DEVICES, value: all}
  - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
  {{- end }}
  {{- with $own.env }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}

{{- define "gpusleuth.mounts" -}}
{{- $own := get (first .).Values (last .) -}}
- {name: config, mountPath: /etc/gpusleuth/config, readOnly: true}
- {name: tmp, mountPath: /tmp}
{{- if $own.existingSecret }}
- {name: secrets, mountPath: /etc/gpusleuth/secrets, readOnly: true}
{{- end }}
{{- with $own.volumeMounts }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{- define "gpusleuth.volumes" -}}
{{- $own := get (first .).Values (last .) -}}
- name: config
  configMap: {name: {{ include "gpusleuth.name" (first .) }}-{{ last . }}}
- name: tmp
  emptyDir: {sizeLimit: 256Mi}
{{- with $own.existingSecret }}
- name: secrets
  secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
{{- end }}
{{- with $own.volumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{/* What the part may ask of the API server; empty if nothing. */}}
{{- define "gpusleuth.rules" -}}
{{- $config := (first .).Values.config }}{{ $drain := dig "act" "drain" dict $config }}
{{- if and (eq (last .) "ship") (dig "ship" "kubernetes" false $config) }}
- {apiGroups: [""], resources: [pods, events], verbs: [list, watch]}
{{- else if and (eq (last .) "act") (eq (get $drain "scheduler") "kubernetes") }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list]}
{{- if not (dig "dry_run" true $drain) }}
- {apiGroups: [""], resources: [nodes], verbs: [patch]}
{{- if $drain.evict }}
- {apiGroups: [""], resources: [pods], verbs: [list]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
