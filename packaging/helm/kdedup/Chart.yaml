apiVersion: v2
name: kdedup
description: A Kafka proxy that drops duplicate records before they reach the log
type: application
version: 0.1.0
appVersion: 0.1.0
# The image has no shell, so the pause before a stop is the kubelet's own.
kubeVersion: ">=1.30.0-0"
