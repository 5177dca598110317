<?xml version="1.0" encoding="utf-8"?>
<ComputeSanitizerOutput>
  <!-- llama.cpp tries to update a CUDA graph. If it gets cudaErrorGraphExecUpdateFailure, it makes a new one. -->
  <record>
    <kind>Api</kind>
    <what>
      <api>cudaGraphExecUpdate|cudaGetLastError</api>
      <result>910</result>
    </what>
  </record>
</ComputeSanitizerOutput>
