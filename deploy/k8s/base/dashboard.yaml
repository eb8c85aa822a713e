# It asks for no password, so it listens only inside its pod:
#   kubectl -n microgpu port-forward deploy/microgpu-dashboard 8090
apiVersion: apps/v1
kind: Deployment
metadata:
  name: microgpu-dashboard
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: microgpu
      app.kubernetes.io/component: dashboard
  template:
    metadata:
      labels:
        app.kubernetes.io/name: microgpu
        app.kubernetes.io/component: dashboard
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dashboard
          image: microgpu
          args: [dashboard]
          env:
            - {name: CLUSTER_REDIS_URL, value: "redis://reader@microgpu-redis:6379"}
            - {name: CLUSTER_REDIS_PASSWORD_FILE, value: /etc/microgpu/passwords/reader}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: password, mountPath: /etc/microgpu/passwords, readOnly: true}
            - {name: tmp, mountPath: /tmp} # for large replies
      volumes:
        - name: password
          secret:
            secretName: microgpu-redis
            items: [{key: reader, path: reader}]
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
