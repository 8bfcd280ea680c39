apiVersion: v2
name: cgperf
description: Profiles every container of every node, all the time
type: application
version: 0.1.0
appVersion: 0.1.0
