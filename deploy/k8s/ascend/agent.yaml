apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: microgpu-agent
  namespace: microgpu
spec:
  template:
    spec:
      containers:
        - name: agent
          env:
            # The libraries that libdcmi.so needs; the loader reads this only at the start.
            - name: LD_LIBRARY_PATH
              value: /usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common
            - {name: ASCEND_FAULT_CONFIGMAP, value: kube-system/mindx-dl-fault-config}
          volumeMounts:
            - {name: ascend-driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
            - {name: vnpu-config, mountPath: /etc/vnpu.cfg}
            - {name: vnpu-lock, mountPath: /run/vnpu_cfg_lock}
      volumes:
        - name: ascend-driver
          hostPath: {path: /usr/local/Ascend/driver, type: DirectoryOrCreate}
        - name: vnpu-config
          hostPath: {path: /etc/vnpu.cfg, type: FileOrCreate}
        - name: vnpu-lock
          hostPath: {path: /run/vnpu_cfg_lock, type: FileOrCreate}
