# Ferry's system daemon on every node. A job's pod mounts the same hostPath at /run/ferry, with readOnly: true.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ferryd
spec:
  selector:
    matchLabels: {app: ferryd}
  # To upgrade a node, delete its pod.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app: ferryd}
    spec:
      hostNetwork: true
      # Shows ranks' pids instead of 0, but lets the daemon see and signal the node's processes of uid 0.
      # hostPID: true
      automountServiceAccountToken: false
      # For preStop, which waits for jobs.
      terminationGracePeriodSeconds: 86400
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ferryd
          # Where you pushed the image of the Containerfile.
          image: localhost/ferry
          command: [ferryd, --system]
          env:
            - {name: NCCL_DEBUG, value: WARN}
          resources:
            requests: {cpu: 1, memory: 1Gi}
            # For RDMA, ask for the NICs by your device plugin's name for them.
            # limits: {rdma/hca: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [IPC_LOCK]}
            seccompProfile: {type: RuntimeDefault}
          readinessProbe:
            exec: {command: [ferryctl, status]}
            timeoutSeconds: 15
          lifecycle:
            preStop:
              exec: {command: [ferryctl, drain]}
          volumeMounts:
            - {name: ferry, mountPath: /run/ferry}
            - {name: history, mountPath: /var/lib/ferry}
      volumes:
        - name: ferry
          hostPath: {path: /run/ferry, type: DirectoryOrCreate}
        - name: history
          hostPath: {path: /var/lib/ferry, type: DirectoryOrCreate}
