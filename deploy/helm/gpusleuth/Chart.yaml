apiVersion: v2
name: gpusleuth
description: Names the root cause of a broken or slow GPU training or inference job
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
