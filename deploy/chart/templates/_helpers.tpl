{{/* Not plain kube-lifeline, which is the name of the DaemonSet that `kube-lifeline manifest` prints. */}}
{{- define "lifeline.name" -}}
{{ .Release.Name | trunc 50 | trimSuffix "-" }}-fence
{{- end }}

{{- define "lifeline.selector" -}}
app.kubernetes.io/name: kube-lifeline-fence
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lifeline.labels" -}}
{{ include "lifeline.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Empty for no. With --reuse-values, a release from before there was this value lacks it. */}}
{{- define "lifeline.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}yes{{ end }}
{{- end }}

{{/* global.imageRegistry takes the place of the repository's own registry, if it names one. */}}
{{- define "lifeline.image" -}}
{{- $repository := .Values.image.repository }}
{{- with (.Values.global | default dict).imageRegistry }}
  {{- $path := regexReplaceAll `^(localhost|[^/]*[.:][^/]*)/` $repository "" }}
  {{- $repository = printf "%s/%s" (trimSuffix "/" .) $path }}
{{- end }}
{{- $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}
