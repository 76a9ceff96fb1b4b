# Derived by make_kuberay.py from the CRDs of KubeRay v1.6.0 (Apache-2.0).
ray.io/v1 RayJob:
  additionalProperties: false
  properties:
    apiVersion: {type: string}
    kind: {type: string}
    metadata: {type: object}
    spec:
      additionalProperties: false
      properties:
        backoffLimit: {type: integer}
        entrypoint: {type: string}
        rayClusterSpec:
          additionalProperties: false
          properties:
            authOptions:
              additionalProperties: false
              properties:
                mode:
                  enum: [disabled, token]
                  type: string
              type: object
            headGroupSpec:
              additionalProperties: false
              properties:
                rayStartParams:
                  additionalProperties: {type: string}
                  type: object
                template:
                  additionalProperties: false
                  properties:
                    spec:
                      additionalProperties: false
                      properties:
                        containers:
                          items:
                            additionalProperties: false
                            properties:
                              image: {type: string}
                              name: {type: string}
                              resources:
                                additionalProperties: false
                                properties:
                                  limits:
                                    additionalProperties:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                    type: object
                                type: object
                            required: [name]
                            type: object
                          type: array
                      required: [containers]
                      type: object
                  type: object
              required: [template]
              type: object
            rayVersion: {type: string}
            workerGroupSpecs:
              items:
                additionalProperties: false
                properties:
                  groupName: {type: string}
                  maxReplicas: {type: integer}
                  minReplicas: {type: integer}
                  rayStartParams:
                    additionalProperties: {type: string}
                    type: object
                  replicas: {type: integer}
                  template:
                    additionalProperties: false
                    properties:
                      spec:
                        additionalProperties: false
                        properties:
                          containers:
                            items:
                              additionalProperties: false
                              properties:
                                image: {type: string}
                                name: {type: string}
                                resources:
                                  additionalProperties: false
                                  properties:
                                    limits:
                                      additionalProperties:
                                        anyOf:
                                        - {type: integer}
                                        - {type: string}
                                        pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                      type: object
                                  type: object
                              required: [name]
                              type: object
                            type: array
                          tolerations:
                            items:
                              additionalProperties: false
                              properties:
                                effect: {type: string}
                                key: {type: string}
                                operator: {type: string}
                              type: object
                            type: array
                        required: [containers]
                        type: object
                    type: object
                required: [groupName, maxReplicas, minReplicas, template]
                type: object
              type: array
          required: [headGroupSpec]
          type: object
        shutdownAfterJobFinishes: {type: boolean}
        ttlSecondsAfterFinished: {type: integer}
      type: object
  type: object
ray.io/v1 RayService:
  additionalProperties: false
  properties:
    apiVersion: {type: string}
    kind: {type: string}
    metadata: {type: object}
    spec:
      additionalProperties: false
      properties:
        rayClusterConfig:
          additionalProperties: false
          properties:
            authOptions:
              additionalProperties: false
              properties:
                mode:
                  enum: [disabled, token]
                  type: string
              type: object
            headGroupSpec:
              additionalProperties: false
              properties:
                rayStartParams:
                  additionalProperties: {type: string}
                  type: object
                template:
                  additionalProperties: false
                  properties:
                    spec:
                      additionalProperties: false
                      properties:
                        containers:
                          items:
                            additionalProperties: false
                            properties:
                              envFrom:
                                items:
                                  additionalProperties: false
                                  properties:
                                    secretRef:
                                      additionalProperties: false
                                      properties:
                                        name: {type: string}
                                      type: object
                                  type: object
                                type: array
                              image: {type: string}
                              name: {type: string}
                              ports:
                                items:
                                  additionalProperties: false
                                  properties:
                                    containerPort: {type: integer}
                                    name: {type: string}
                                  required: [containerPort]
                                  type: object
                                type: array
                              resources:
                                additionalProperties: false
                                properties:
                                  limits:
                                    additionalProperties:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                    type: object
                                type: object
                            required: [name]
                            type: object
                          type: array
                      required: [containers]
                      type: object
                  type: object
              required: [template]
              type: object
            rayVersion: {type: string}
            workerGroupSpecs:
              items:
                additionalProperties: false
                properties:
                  groupName: {type: string}
                  maxReplicas: {type: integer}
                  minReplicas: {type: integer}
                  rayStartParams:
                    additionalProperties: {type: string}
                    type: object
                  replicas: {type: integer}
                  template:
                    additionalProperties: false
                    properties:
                      spec:
                        additionalProperties: false
                        properties:
                          containers:
                            items:
                              additionalProperties: false
                              properties:
                                envFrom:
                                  items:
                                    additionalProperties: false
                                    properties:
                                      secretRef:
                                        additionalProperties: false
                                        properties:
                                          name: {type: string}
                                        type: object
                                    type: object
                                  type: array
                                image: {type: string}
                                name: {type: string}
                                resources:
                                  additionalProperties: false
                                  properties:
                                    limits:
                                      additionalProperties:
                                        anyOf:
                                        - {type: integer}
                                        - {type: string}
                                        pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                      type: object
                                  type: object
                              required: [name]
                              type: object
                            type: array
                          tolerations:
                            items:
                              additionalProperties: false
                              properties:
                                effect: {type: string}
                                key: {type: string}
                                operator: {type: string}
                              type: object
                            type: array
                        required: [containers]
                        type: object
                    type: object
                required: [groupName, maxReplicas, minReplicas, template]
                type: object
              type: array
          required: [headGroupSpec]
          type: object
        serveConfigV2: {type: string}
      required: [rayClusterConfig]
      type: object
  type: object
