apiVersion: v2
name: microgpu
description: A node agent for NVIDIA GPUs and Huawei Ascend NPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.20.0-0"
