# Tasks do not authenticate each other, so only a job's own pods may reach it. No port is named,
# because gloo, NCCL and RPC each pick free ones. Apply this before the jobs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: digits
spec:
  podSelector:
    matchLabels: {training.kubeflow.org/job-name: digits}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {training.kubeflow.org/job-name: digits}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: digits-ps
spec:
  podSelector:
    matchLabels: {training.kubeflow.org/job-name: digits-ps}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {training.kubeflow.org/job-name: digits-ps}
---
# A TrainJob's pods belong to a JobSet of the same name.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: digits-trainjob
spec:
  podSelector:
    matchLabels: {jobset.sigs.k8s.io/jobset-name: digits-trainjob}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {jobset.sigs.k8s.io/jobset-name: digits-trainjob}
