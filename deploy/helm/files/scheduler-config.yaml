# For kube-scheduler's --config, beside an extender on its own host or in its own pod.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
extenders:
  - urlPrefix: http://127.0.0.1:8091
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    weight: 5
    nodeCacheCapable: true
    ignorable: true # while the extender is down, pods are scheduled without it
    httpTimeout: 30s # a bind may wait 20 s for its turn
    managedResources: # name yours
      - name: nvidia.com/gpu-mem
      - name: aliyun.com/gpu-mem
