// Lets the app query the indexes of one AI Search service.
param serviceName string
param principalId string

var indexDataReader = '1407120a-92aa-4202-b7e9-c0e197c71c8f'

resource service 'Microsoft.Search/searchServices@2023-11-01' existing = {
  name: serviceName
}

resource reader 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: service
  name: guid(service.id, principalId, indexDataReader)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', indexDataReader)
    principalId: principalId
    principalType: 'ServicePrincipal'
  }
}
