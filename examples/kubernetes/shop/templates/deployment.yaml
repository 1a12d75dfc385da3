apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: { app: {{ .Release.Name }} }
  template:
    metadata:
      labels:
        app: {{ .Release.Name }}
        {{- include "seawall.podLabels" .Subcharts.seawall | nindent 8 }}
      annotations:
        {{- include "seawall.podAnnotations" .Subcharts.seawall | nindent 8 }}
    spec:
      terminationGracePeriodSeconds: 60 # the app's 30 seconds, then seawall's
      initContainers:
        {{- include "seawall.sidecar" .Subcharts.seawall | nindent 8 }}
      containers:
        - name: app
          image: {{ required "image is required" .Values.image | quote }}
          env:
            - { name: OPENAI_BASE_URL, value: "http://127.0.0.1:7410/openai/v1" }
            {{- include "seawall.appEnv" .Subcharts.seawall | nindent 12 }}
          volumeMounts:
            {{- include "seawall.appVolumeMounts" .Subcharts.seawall | nindent 12 }}
      volumes:
        {{- include "seawall.volumes" .Subcharts.seawall | nindent 8 }}
