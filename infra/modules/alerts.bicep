// Alerts and a workbook, from the queries in ../kql.
param location string
param workspaceId string
param emails array

var owner = '8e3af657-a8ff-443c-a75c-2fe8c4bcb635'
var queries = {
  success: loadTextContent('../kql/success-rate.kql')
  failures: loadTextContent('../kql/failures.kql')
  latency: loadTextContent('../kql/latency.kql')
  bypass: loadTextContent('../kql/approval-bypass.kql')
  unknown: loadTextContent('../kql/unknown-outcomes.kql')
  poison: loadTextContent('../kql/poison-messages.kql')
  traces: loadTextContent('../kql/missing-traces.kql')
}

// Refusals do not count, or a caller's own mistakes would wake someone.
var underTarget = '''
| summarize calls = sum(calls), faulted = sum(faulted) by tool
| where 100.0 * (calls - faulted) / calls < 95
'''

// Each fires on any row. A stateful rule is silent while it is fired, and reports "Resolved" once its rows
// leave the window. That suits a rate, tracked for each tool. It would hide a second incident, and call an
// unsettled one resolved, so the rules for incidents are stateless.
var rules = [
  {
    name: 'success-rate'
    description: 'The server failed more than 5% of the calls to a tool.'
    query: '${queries.success}\n${underTarget}'
    severity: 2
    window: 'PT15M'
    isStateful: true
  }
  {
    name: 'approval-bypass'
    description: 'A call that needs approval ran without an approval of its own.'
    query: queries.bypass
    severity: 0
    window: 'PT1H'
    isStateful: false
  }
  {
    name: 'unknown-outcomes'
    description: 'A write may or may not have happened, and is blocked until it is settled.'
    query: queries.unknown
    severity: 1
    window: 'PT15M'
    isStateful: false
  }
  {
    name: 'poison-messages'
    description: 'A background task was given up after its last delivery.'
    query: queries.poison
    severity: 2
    window: 'PT15M'
    isStateful: false
  }
]

var panels = [
  { title: 'Success rate', query: queries.success }
  { title: 'Failures', query: queries.failures }
  { title: 'Latency', query: queries.latency }
  { title: 'Approval bypass', query: queries.bypass }
  { title: 'Unknown outcomes', query: queries.unknown }
  { title: 'Poison messages', query: queries.poison }
  { title: 'Calls without a span', query: queries.traces }
]

resource people 'Microsoft.Insights/actionGroups@2023-01-01' = {
  name: 'on-call'
  location: 'global'
  properties: {
    enabled: true
    groupShortName: 'toolcrib'
    emailReceivers: map(emails, email => { name: uniqueString(email), emailAddress: email, useCommonAlertSchema: true })
    armRoleReceivers: empty(emails) ? [{ name: 'owners', roleId: owner, useCommonAlertSchema: true }] : []
  }
}

resource alerts 'Microsoft.Insights/scheduledQueryRules@2023-12-01' = [
  for rule in rules: {
    name: rule.name
    location: location
    kind: 'LogAlert'
    properties: {
      enabled: true
      description: rule.description
      severity: rule.severity
      scopes: [workspaceId]
      evaluationFrequency: 'PT5M'
      windowSize: rule.window
      autoMitigate: rule.isStateful
      skipQueryValidation: true // A new workspace has no tables yet.
      criteria: {
        allOf: [
          {
            query: rule.query
            timeAggregation: 'Count'
            operator: 'GreaterThan'
            threshold: 0
            dimensions: rule.isStateful ? [{ name: 'tool', operator: 'Include', values: ['*'] }] : []
          }
        ]
      }
      actions: { actionGroups: [people.id] }
    }
  }
]

resource workbook 'Microsoft.Insights/workbooks@2023-06-01' = {
  name: guid(workspaceId, 'calls')
  location: location
  kind: 'shared'
  properties: {
    displayName: 'MCP calls in the last 24 hours'
    category: 'workbook'
    sourceId: workspaceId
    serializedData: string({
      version: 'Notebook/1.0'
      fallbackResourceIds: [workspaceId]
      items: map(panels, panel => {
        type: 3 // A query.
        name: panel.title
        content: {
          version: 'KqlItem/1.0'
          title: panel.title
          query: panel.query
          size: 0
          queryType: 0
          resourceType: 'microsoft.operationalinsights/workspaces'
          timeContext: { durationMs: 86400000 }
        }
      })
    })
  }
}
