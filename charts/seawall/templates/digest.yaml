{{- $digest := .Values.monitoring.digest }}
{{- if $digest.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "seawall.metadata" (dict "root" . "suffix" "-digest") | nindent 2 }}
spec:
  schedule: {{ quote $digest.schedule }}
  timeZone: {{ quote $digest.timeZone }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 600
      template:
        metadata:
          labels: {{- include "seawall.labels" . | nindent 12 }}
            app.kubernetes.io/component: digest
        spec:
          {{- include "seawall.podBasics" . | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: digest
              image: {{ include "seawall.image" . | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              args:
                - digest
                - --prometheus
                - {{ required "monitoring.digest.prometheusUrl is required" $digest.prometheusUrl | quote }}
              {{- with $digest.slackWebhookFrom }}
              env:
                - name: SEAWALL_SLACK_WEBHOOK
                  valueFrom: { secretKeyRef: {{ toJson . }} }
              {{- end }}
              resources:
                requests: { cpu: 10m, memory: 32Mi }
                limits: { memory: 128Mi }
              securityContext: {{- toYaml .Values.securityContext | nindent 16 }}
{{- end }}
