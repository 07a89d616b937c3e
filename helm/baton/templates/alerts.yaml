{{- $alerts := .Values.monitoring.alerts -}}
{{- if $alerts.enabled -}}
{{- $name := include "baton.name" . -}}
{{- /* The labels that the ServiceMonitor gives. Every gateway reports every worker, hence `max by (worker)`. */ -}}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace $name -}}
{{- $labels := printf "namespace: %q, job: %q" .Release.Namespace $name -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "baton.monitoringMetadata" (list . .Values.monitoring.labels "") | nindent 2 }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        - alert: BatonDown
          expr: |
            absent(baton_ready{ {{- $ours }}} == 1)
          for: 2m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: No gateway can serve.
        - alert: BatonRequestsFailing
          expr: |
            sum(rate(baton_requests_total{ {{- $ours }}, status=~"UNAVAILABLE|INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
              / sum(rate(baton_requests_total{ {{- $ours }}}[5m])) > 0.01
          for: 5m
          labels: {severity: critical, {{ $labels }}}
          annotations:
            summary: More than 1% of requests end in an error of the server's.
        - alert: BatonRefusingRequests
          expr: |
            sum(rate(baton_requests_total{ {{- $ours }}, status="RESOURCE_EXHAUSTED"}[5m]))
              / sum(rate(baton_requests_total{ {{- $ours }}}[5m])) > 0.01
          for: 5m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: More than 1% of requests are refused for lack of room.
        - alert: BatonSlowFirstToken
          expr: |
            histogram_quantile(0.95, sum by (le) (rate(baton_time_to_first_token_seconds_bucket{ {{- $ours }}}[5m])))
              > {{ $alerts.firstTokenSeconds }}
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: One request in 20 waits over {{ $alerts.firstTokenSeconds }} s for its first token.
        - alert: BatonSlowTokens
          expr: |
            histogram_quantile(0.95, sum by (le) (rate(baton_time_between_tokens_seconds_bucket{ {{- $ours }}}[5m])))
              > {{ $alerts.betweenTokensSeconds }}
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: One token in 20 takes over {{ $alerts.betweenTokensSeconds }} s.
        - alert: BatonWorkerUnwell
          expr: |
            max by (worker) (baton_worker_state{ {{- $ours }}, state=~"failed|stalled"}) == 1
          for: 5m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Worker {{ "{{ $labels.worker }}" }} has failed or stalled.
        - alert: BatonWorkerLoadingTooLong
          expr: |
            max by (worker) (baton_worker_state{ {{- $ours }}, state="loading"}) == 1
          for: {{ int .Values.loadSeconds }}s
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Worker {{ "{{ $labels.worker }}" }} has not loaded its model in the time allowed.
        - alert: BatonFailovers
          expr: |
            sum(increase(baton_failovers_total{ {{- $ours }}}[10m])) > 0
          labels: {severity: info, {{ $labels }}}
          annotations:
            summary: Requests have lost a worker.
        - alert: BatonPreempting
          expr: |
            max by (worker) (rate(baton_worker_preemptions_total{ {{- $ours }}}[5m])) > 0.1
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Worker {{ "{{ $labels.worker }}" }} keeps running out of pages.
        - alert: BatonKernelsFailed
          expr: |
            max by (worker) (baton_worker_kernels_failed{ {{- $ours }}}) == 1
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Worker {{ "{{ $labels.worker }}" }} runs without its kernels.
        - alert: BatonStoreDown
          expr: |
            min by (shard) (baton_store_up{ {{- $ours }}}) == 0
          for: 2m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Store shard {{ "{{ $labels.shard }}" }} does not answer.
        - alert: BatonStoreFull
          expr: |
            max by (shard) (baton_store_reserved_bytes{ {{- $ours }}} / baton_store_budget_bytes{ {{- $ours }}}) > 0.9
          for: 10m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Live requests hold over 90% of store shard {{ "{{ $labels.shard }}" }}.
        - alert: BatonStoreDiskErrors
          expr: |
            max by (shard) (increase(baton_store_disk_errors_total{ {{- $ours }}}[15m])) > 0
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: Store shard {{ "{{ $labels.shard }}" }} has failed to write or read its disk.
        - alert: BatonCatalogAway
          expr: |
            max(baton_store_catalog_away{ {{- $ours }}}) == 1
          for: 5m
          labels: {severity: warning, {{ $labels }}}
          annotations:
            summary: The store cannot reach its Redis.
{{- end }}
