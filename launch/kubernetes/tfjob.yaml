# Asynchronous training. The operator gives each pod its TF_CONFIG, so all run the same command.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: digits-ps
spec:
  runPolicy:
    cleanPodPolicy: Running
  tfReplicaSpecs:
    Chief:
      replicas: 1
      # Retries 143 (preempted) and 200 (a peer was lost), but not 1 (an error in the job). It also
      # retries 137 (out of memory) without limit, until max_restarts_without_progress gives 1.
      restartPolicy: ExitCode
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          terminationGracePeriodSeconds: 120  # enough for a step and a checkpoint
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
          containers:
            - name: tensorflow  # the name that the operator looks for
              image: torchest:0.2.0
              command: [torchest, run, digits_ps.yaml, run.max_restarts_without_progress=10,
                        run.model_dir=/runs/digits-ps]
              ports:
                - {name: tfjob-port, containerPort: 2222}
              resources:
                requests: {cpu: "1", memory: 2Gi}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: torchest-runs}
    Worker: {replicas: 2, restartPolicy: ExitCode, template: *pod}
    PS: {replicas: 2, restartPolicy: ExitCode, template: *pod}
    Evaluator: {replicas: 1, restartPolicy: ExitCode, template: *pod}
