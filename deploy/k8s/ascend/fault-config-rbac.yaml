apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: microgpu-fault-config
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [mindx-dl-fault-config]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: microgpu-fault-config
  namespace: kube-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: microgpu-fault-config
subjects:
  - kind: ServiceAccount
    name: microgpu-agent
    namespace: microgpu
