{{- if .Values.ship.enabled }}
{{- $part := list . "ship" }}{{ $own := .Values.ship }}
{{- /* YAML reads a bare `off` as false. */}}
{{- $probes := not (has (dig "ship" "probes" "auto" .Values.config | toString) (list "off" "false")) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpusleuth.metadata" $part | nindent 2 }}
spec:
  minReadySeconds: 10
  updateStrategy:
    # No surge: one shipper locks the node's state folder.
    rollingUpdate: {maxUnavailable: {{ toJson $own.maxUnavailable }}}
  {{- include "gpusleuth.pod" $part | nindent 2 }}
      hostPID: true
      {{- if $own.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      containers:
        - {{ include "gpusleuth.container" $part | indent 10 | trim }}
          {{- if and $probes (not $own.privileged) }}
          # From the container's own cgroup namespace, the jobs' cgroups cannot be found.
          command: [nsenter, --target=1, --cgroup, gpusleuth]
          {{- end }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            {{- if $own.privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: {{ $probes }}  # Kubernetes ties this to SYS_ADMIN
            capabilities:
              drop: [ALL]
              add:
                - DAC_READ_SEARCH  # other users' logs
                - SYS_PTRACE  # their ranks, through /proc
                - SETUID  # to open a file as its folder's owner, and to parse dumps as nobody
                - SETGID
                - KILL  # to end that parser
                {{- if $probes }}
                - SYS_ADMIN  # eBPF
                {{- end }}
            seccompProfile: {type: RuntimeDefault}
            # The default profiles forbid looking into processes outside the container.
            appArmorProfile: {type: Unconfined}
            seLinuxOptions: {type: spc_t}
            {{- end }}
          volumeMounts:
            {{- include "gpusleuth.mounts" $part | nindent 12 }}
            - {name: state, mountPath: /var/lib/gpusleuth}
            - {name: logs, mountPath: /var/log, readOnly: true, mountPropagation: HostToContainer}
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
            {{- if dig "ship" "journal" true .Values.config }}
            - {name: journal, mountPath: /run/log/journal, readOnly: true}
            - {name: machine-id, mountPath: /etc/machine-id, readOnly: true}
            {{- end }}
      volumes:
        {{- include "gpusleuth.volumes" $part | nindent 8 }}
        - {name: state, hostPath: {path: {{ quote $own.stateDir }}, type: DirectoryOrCreate}}
        - {name: logs, hostPath: {path: /var/log, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        {{- if dig "ship" "journal" true .Values.config }}
        - {name: journal, hostPath: {path: /run/log/journal, type: DirectoryOrCreate}}
        - {name: machine-id, hostPath: {path: /etc/machine-id, type: File}}
        {{- end }}
{{- end }}
