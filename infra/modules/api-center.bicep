// Lists the server in API Center, with a version for each release.
// Bicep 0.29 has no types for the API version that knows MCP, hence each BCP081.
param name string
param location string
param title string
param release string
param mcpUrl string

#disable-next-line BCP081
resource center 'Microsoft.ApiCenter/services@2024-06-01-preview' = {
  name: name
  location: location
  sku: { name: 'Free' }
  properties: {}
}

// Azure creates it with the service.
#disable-next-line BCP081
resource workspace 'Microsoft.ApiCenter/services/workspaces@2024-06-01-preview' existing = {
  parent: center
  name: 'default'
}

#disable-next-line BCP081
resource host 'Microsoft.ApiCenter/services/workspaces/environments@2024-06-01-preview' = {
  parent: workspace
  name: 'function-app'
  properties: { title: title, kind: 'production' }
}

#disable-next-line BCP081
resource api 'Microsoft.ApiCenter/services/workspaces/apis@2024-06-01-preview' = {
  parent: workspace
  name: 'tools'
  properties: { title: title, kind: 'mcp' }
}

#disable-next-line BCP081
resource version 'Microsoft.ApiCenter/services/workspaces/apis/versions@2024-06-01-preview' = {
  parent: api
  name: 'release-${release}'
  // A named release is listed before it has been qualified.
  properties: { title: release, lifecycleStage: release == 'main' ? 'production' : 'preview' }
}

#disable-next-line BCP081
resource definition 'Microsoft.ApiCenter/services/workspaces/apis/versions/definitions@2024-06-01-preview' = {
  parent: version
  name: 'streamable'
  properties: { title: 'Streamable HTTP' }
}

#disable-next-line BCP081
resource listing 'Microsoft.ApiCenter/services/workspaces/apis/deployments@2024-06-01-preview' = {
  parent: api
  name: 'release-${release}'
  properties: {
    title: release
    state: 'active'
    // These two start at the service, unlike a resource id.
    #disable-next-line use-resource-id-functions
    environmentId: '/workspaces/default/environments/${host.name}'
    definitionId: '/workspaces/default/apis/tools/versions/${version.name}/definitions/${definition.name}'
    server: { runtimeUri: [mcpUrl] }
  }
}
