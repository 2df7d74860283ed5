# Every task reads and writes model_dir, so the storage class has to offer ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: torchest-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
