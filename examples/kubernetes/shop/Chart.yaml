apiVersion: v2
name: shop
description: An app with seawall as its sidecar
version: 0.1.0
dependencies:
  - name: seawall
    version: 0.1.0
    repository: file://../../../charts/seawall
